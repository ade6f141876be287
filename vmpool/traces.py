"""Records OpenTelemetry spans. Without `traces.endpoint` they cost nothing, and the SDK is not imported."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from vmpool import __version__
from vmpool.errors import HostError

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_NOTHING = nullcontext()
_EXPORT_S = 5
_tracer: "Tracer | None" = None


def export_to(endpoint: str, sample: float) -> Callable[[], None]:
    """Starts exporting spans, and returns the function that sends the last ones."""
    global _tracer
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
    except ImportError:
        raise HostError(
            "traces.endpoint needs OpenTelemetry's SDK. Install vmpool with its extra `traces`."
        ) from None
    resource = Resource.create({"service.name": "vmpool", "service.version": __version__})
    provider = TracerProvider(ParentBasedTraceIdRatio(sample), resource, shutdown_on_exit=False)
    url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_S)))
    # The MCP library's spans then lead to ours.
    trace.set_tracer_provider(provider)
    _tracer = provider.get_tracer("vmpool")
    return provider.shutdown


def span(name: str, parent: str | None = None, **attributes: str) -> AbstractContextManager[None]:
    """Returns a context that is recorded as a span.

    `parent` is a W3C traceparent. An empty one starts a trace, and None goes on with the current one.
    """
    return _span(_tracer, name, parent, attributes) if _tracer else _NOTHING


def annotate(**attributes: str) -> None:
    """Adds attributes to the current span."""
    if _tracer:
        from opentelemetry import trace

        trace.get_current_span().set_attributes({f"vmpool.{key}": text for key, text in attributes.items()})


@contextmanager
def _span(tracer: "Tracer", name: str, parent: str | None, attributes: dict[str, str]) -> Iterator[None]:
    from opentelemetry.trace import StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = None if parent is None else TraceContextTextMapPropagator().extract({"traceparent": parent})
    # An error's message may quote a caller's paths or a guest's text, so only its type is recorded.
    with tracer.start_as_current_span(
        name, context, record_exception=False, set_status_on_exception=False
    ) as current:
        annotate(**attributes)
        try:
            yield
        except Exception as error:
            current.set_status(StatusCode.ERROR, type(error).__name__)
            raise
