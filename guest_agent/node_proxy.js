// Node.js ignores the proxy variables. This is loaded first, and sends fetch, http and https through the proxy.
"use strict";

const LOCAL = /^(sandbox-[0-9a-f]{8}|localhost|.*\.localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1?\]?)$/i;
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");
const proxy = /^http:\/\/([\d.]+):(\d+)$/.exec(process.env.HTTPS_PROXY || "");

function openTunnel(host, port, done) {
  const target = /^[^[]*:/.test(host) ? `[${host}]:${port}` : `${host}:${port}`;
  const options = { host: proxy[1], port: proxy[2], method: "CONNECT", path: target, headers: { host: target } };
  require("http")
    .request({ ...options, agent: false })
    .on("error", done)
    .on("connect", ({ statusCode, statusMessage }, socket) => {
      if (statusCode === 200) return done(null, socket);
      socket.destroy();
      const code = statusCode === 403 ? "EACCES" : "ECONNREFUSED";
      done(Object.assign(new Error(`connect ${code} ${target}: ${statusMessage}`), { code }));
    })
    .end();
}

function routeAgent({ prototype }, wrap) {
  const direct = prototype.createConnection;
  prototype.createConnection = function (options, done) {
    if (!options.host || options.socketPath || options.socket || LOCAL.test(options.host) || !done) {
      return direct.apply(this, arguments);
    }
    openTunnel(options.host, options.port, (error, socket) =>
      error ? done(error) : done(null, wrap ? direct.call(this, { ...options, socket }) : socket),
    );
  };
}

function connectForFetch({ hostname, protocol, port, servername }, done) {
  const secure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  const net = require("net");
  const opened = (error, socket) => {
    if (error || !secure) return done(error, socket);
    servername = net.isIP(host) ? undefined : servername || host;
    whenReady(require("tls").connect({ socket, host, servername }), "secureConnect", done);
  };
  port ||= secure ? 443 : 80;
  if (LOCAL.test(host)) whenReady(net.connect({ host, port }), "connect", opened);
  else openTunnel(host, port, opened);
}

function whenReady(socket, event, done) {
  socket.once("error", done).once(event, () => done(null, socket.off("error", done)));
}

// On first use, since fetch is slow to load.
function routeFetch() {
  const direct = globalThis.fetch;
  let routed = false;
  globalThis.fetch = function fetch(input, options) {
    if (!routed) {
      routed = true;
      const programChose = globalThis[DISPATCHER] && globalThis[DISPATCHER].constructor.name !== "Agent";
      new Headers();
      const Agent = globalThis[DISPATCHER].constructor;
      if (!programChose) globalThis[DISPATCHER] = new Agent({ connect: connectForFetch });
    }
    return direct(input, options);
  };
}

if (proxy) {
  routeAgent(require("http").Agent, false);
  routeAgent(require("https").Agent, true);
  if (globalThis.fetch) routeFetch();
}
