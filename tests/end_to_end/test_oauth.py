"""JWTs from an issuer that the test runs on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from mcp.client.auth.utils import extract_resource_metadata_from_www_auth
from mcp.shared.auth import ProtectedResourceMetadata

from tests.support.daemon import free_port
from tests.support.guest import value_of
from tests.support.mcp import ask, over_http
from vmpool import HostError, NotAllowed, SandboxGone
from vmpool.config import OauthConfig
from vmpool.service.auth import oauth

KEYS = {"RS256": rsa.generate_private_key(65537, 2048), "ES256": ec.generate_private_key(ec.SECP256R1())}


class Provider(ThreadingHTTPServer):
    def __init__(self):
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.asked.append(self.path)
                document = provider.documents().get(self.path)
                self.send_response(200 if document else 404)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/realm"
        self.port = free_port()
        self.resource = f"http://127.0.0.1:{self.port}/mcp"
        self.published, self.asked = list(KEYS), []

    def documents(self):
        keys = [
            jwt.get_algorithm_by_name(name).to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": name}
            for name in self.published
        ]
        metadata = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        return {
            "/.well-known/oauth-authorization-server/realm": metadata,
            "/realm/keys": keys and {"keys": keys},
        }

    def token(self, algorithm="RS256", key=None, kid="RS256", **changes):
        claims = {
            "iss": self.url,
            "aud": self.resource,
            "sub": "shop",
            "scope": "run",
            "exp": time.time() + 600,
        }
        claims = {name: value for name, value in (claims | changes).items() if value is not None}
        return jwt.encode(claims, KEYS.get(algorithm) if key is None else key, algorithm, {"kid": kid})


@pytest.fixture
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def guarded(make_daemon, provider):
    section = {"issuer": provider.url, "resource": provider.resource, "scope": "run"}
    return make_daemon(server={"listen": f"127.0.0.1:{provider.port}"}, oauth=section).start()


async def test_a_client_finds_the_issuer_and_its_jwt_is_a_tenant_of_its_own(guarded, provider):
    refused = httpx2.post(provider.resource, trust_env=False)
    document = httpx2.get(extract_resource_metadata_from_www_auth(refused), trust_env=False).json()
    metadata = ProtectedResourceMetadata.model_validate(document)
    assert (str(metadata.resource), metadata.scopes_supported) == (provider.resource, ["run"])
    assert document["authorization_servers"] == [provider.url]
    for mode in ("auto", "legacy"):
        async with over_http(guarded, provider.token("ES256", kid="ES256"), mode) as mcp:
            assert (await ask(mcp, "run_code", code="6 * 7"))[0] == "42"
    with guarded.remote(provider.token(scope="run vmpool:list")) as client, client.create() as box:
        assert [found.tenant for found in client.list()] == ["oauth:shop"]
        for other in (provider.token(sub="other"), guarded.token("--tenant", "shop")):
            with guarded.remote(other) as stranger, pytest.raises(SandboxGone):
                stranger.get(box.id)
        with guarded.remote(client.create_token(sandbox=box.id)) as user:
            assert value_of(user.get(box.id), "1") == "1"
        with guarded.remote(provider.token(exp=time.time() + 2)) as brief:
            with pytest.raises(NotAllowed, match="may not list"):
                brief.list()
            with pytest.raises(NotAllowed, match="during the call"):
                brief.get(box.id).run_command("sleep 600")


def test_a_jwt_with_any_flaw_is_refused(guarded, provider):
    def answer_to(token):
        return httpx2.get(
            guarded.http("/metrics"), headers={"Authorization": f"Bearer {token}"}, trust_env=False
        )

    sound = provider.token()
    assert "--metrics" in answer_to(sound).text
    for token in (
        provider.token(iss="https://other.test"),
        provider.token(aud="https://other.test/mcp"),
        provider.token(aud=None),
        provider.token(exp=None),
        provider.token(exp=time.time() - 1),
        provider.token(nbf=time.time() + 600),
        provider.token(sub=None),
        provider.token(sub="a\nb"),
        provider.token(key=rsa.generate_private_key(65537, 2048)),
        provider.token("ES256"),
        provider.token("HS256", "k" * 32),
        provider.token("none"),
        *(provider.token(kid=f"unknown-{number}") for number in range(5)),
        sound[:-8],
        "e30.e30.",
        "..",
    ):
        answer = answer_to(token)
        assert (answer.status_code, "invalid_token" in answer.headers["www-authenticate"]) == (401, True)
    lacking = answer_to(provider.token(scope="runs"))
    assert (lacking.status_code, "insufficient_scope" in lacking.headers["www-authenticate"]) == (403, True)
    assert provider.asked.count("/realm/keys") == 1


async def test_keys_follow_the_issuer_and_outlast_its_outage(provider, monkeypatch):
    monkeypatch.setattr(oauth, "_SOONEST_FETCH_S", 0)
    issuer = oauth.JwtVerifier(OauthConfig(issuer=provider.url, resource=provider.resource))
    old, new = provider.token(), provider.token("ES256", kid="ES256")

    async def tenant_of(token):
        await issuer.learn_keys_for(token)
        return issuer.verify(token).tenant

    provider.published = []
    with pytest.raises(HostError, match="cannot be fetched"):
        await tenant_of(old)
    provider.published = ["RS256"]
    assert await tenant_of(old) == "oauth:shop"
    provider.published = []
    with pytest.raises(NotAllowed):
        await tenant_of(new)
    assert await tenant_of(old) == "oauth:shop"
    provider.published = ["ES256"]
    assert await tenant_of(new) == "oauth:shop"
    with pytest.raises(NotAllowed, match="not one of the issuer's"):
        await tenant_of(old)


def test_entra_ids_scopes_are_asked_for_in_full_and_granted_by_their_last_part(make_daemon, provider):
    scopes = {"scope": "api://app/run", "list_scope": "api://app/list"}
    section = {"issuer": provider.url, "resource": provider.resource, **scopes}
    daemon = make_daemon(server={"listen": f"127.0.0.1:{provider.port}"}, oauth=section).start()
    challenge = httpx2.post(provider.resource, trust_env=False).headers["www-authenticate"]
    assert 'scope="api://app/run api://app/list"' in challenge
    with daemon.remote(provider.token(scope=None, scp="run list")) as client:
        assert client.list() == []
    with pytest.raises(NotAllowed, match="lacks the scope"):
        daemon.remote(provider.token(scope=None, scp="list"))
