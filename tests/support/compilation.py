"""Counts the programs that XLA compiles."""

from contextlib import contextmanager
from unittest import mock

from jax import monitoring


@contextmanager
def compiled_programs():
    names = []

    def listen(event, _, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    monitoring.register_event_duration_secs_listener(listen)
    try:
        # Whether programs are dropped depends on the tests that ran before.
        with mock.patch("flowjax.streaming.make_room_for_programs"):
            yield names
    finally:
        monitoring.unregister_event_duration_listener(listen)
