"""The entry point: sets up the process, runs a command, and turns errors into exit codes."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from flowjax.cli.arguments import build_parser
from flowjax.cli.commands import COMMANDS
from flowjax.errors import ConfigError, FlowjaxError, JudgeError


def main(argv: Sequence[str] | None = None) -> int:
    """0: the run finished. 2: bad usage or an unreadable file. 1: anything else."""
    args = build_parser().parse_args(argv)
    # Otherwise `transformers` announces that torch is missing, and flowjax does not need it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if args.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        args.first_host = args.command == "label" or _join_hosts(args) == 0
        COMMANDS[args.command](args)
    except (FlowjaxError, JudgeError, OSError) as error:
        print(f"flowjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, FlowjaxError) else 1
    except KeyboardInterrupt:
        print("flowjax: interrupted; the output was left as it was.", file=sys.stderr)
        return 1
    return 0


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
