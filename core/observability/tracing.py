"""OpenTelemetry spans. A trace crosses Temporal as a `traceparent` inside the request's encrypted payloads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..security.redaction import redact

_tracer = trace.get_tracer("agent_reach")
_propagator = TraceContextTextMapPropagator()


def get_current_traceparent() -> str | None:
    """Return the W3C `traceparent` of the current span, or None outside a trace."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")


def build_trace_headers() -> dict[str, str]:
    """Return the HTTP headers that propagate the current trace."""
    return {"traceparent": traceparent} if (traceparent := get_current_traceparent()) else {}


def use_traceparent(traceparent: str | None) -> AbstractContextManager[object]:
    """Return a context manager in which the remote span `traceparent`, if it is valid, is the current span."""
    remote_span = trace.get_current_span(_propagator.extract({"traceparent": traceparent})) if traceparent else None
    if remote_span is None or not remote_span.get_span_context().is_valid:
        return nullcontext()
    return trace.use_span(remote_span, record_exception=False, set_status_on_exception=False)


@contextmanager
def start_span(name: str, traceparent: str | None = None, **attributes: Any) -> Iterator[None]:
    """Run the block in the span `name`, a child of `traceparent`. Without an exporter, only propagate `traceparent`.

    An exception is recorded by its type alone, because its message can quote a payload.
    """
    with use_traceparent(traceparent):
        if not (span := _tracer.start_span(name)).get_span_context().is_valid:
            yield
            return
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            annotate_span(**attributes)
            try:
                yield
            except Exception as error:
                annotate_span(has_failed=True, error=type(error).__name__)
                raise


def annotate_span(has_failed: bool = False, **attributes: Any) -> None:
    """Add the redacted `attributes` to the current span, and with `has_failed`, set its status to error."""
    if (span := trace.get_current_span()).is_recording():
        span.set_attributes({f"reach.{name}": redact(value) for name, value in attributes.items() if value is not None})
        if has_failed:
            span.set_status(trace.StatusCode.ERROR)
