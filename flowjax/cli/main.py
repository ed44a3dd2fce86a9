"""The entry point: sets up the process, runs a command, and turns errors into exit codes."""

import atexit
import gc
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flowjax.cli.arguments import build_parser
from flowjax.errors import ConfigError, FlowjaxError, JudgeError

_OBJECTS_PER_COLLECTION = 50_000
_CACHE_BYTES = 4 << 30


def main(argv: Sequence[str] | None = None) -> int:
    """0: finished. 2: bad usage or an unreadable file. 3: `--fail-above`. 1: anything else."""
    args = build_parser().parse_args(argv)
    # Otherwise `transformers` announces that torch is missing, and flowjax does not need it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if argv is None:  # the process is ours; `transformers` would spend seconds importing torch
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        # Imports and tracing make millions of lasting objects, which each collection would visit.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    if args.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from flowjax.cli.commands import COMMANDS  # only now, so that `--help` need not wait

        if "dtype" in args:
            _keep_compiled_programs()
        args.first_host = "distributed" not in args or _join_hosts(args) == 0
        return COMMANDS[args.command](args) or 0
    except (FlowjaxError, JudgeError, OSError) as error:
        print(f"flowjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, FlowjaxError) else 1
    except KeyboardInterrupt:
        print("flowjax: interrupted; run the same command again to go on.", file=sys.stderr)
        return 1


def _keep_compiled_programs() -> None:
    """JAX reads these when it is imported. A user's own values win."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(OSError, RuntimeError):  # with no home to write to, every run compiles
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowjax"
            # What lies there gets executed, so it is for this user alone.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _join_hosts(args: Namespace) -> int:
    """This host's index."""
    given = [value is not None for value in (args.coordinator, args.num_processes, args.process_id)]
    if not (args.distributed or any(given)):
        return 0
    if not (args.distributed or all(given)):
        raise ConfigError("Give --coordinator, --num-processes and --process-id together.")
    import jax

    # JAX would listen on every interface, even for a coordinator that is on loopback.
    local = (args.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            coordinator_bind_address=args.coordinator if local else None,
        )
    except ValueError as error:
        raise ConfigError(f"Cannot join the other hosts: {error}") from error
    return jax.process_index()
