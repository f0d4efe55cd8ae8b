"""Fuzzes the parsers of peers' bytes, guided by coverage. Not part of CI.

    pip install atheris
    python -m tests.fuzz --seconds 180

A finding ends the run with its traceback, and leaves its input in a `crash-*` file, which
`python -m tests.fuzz FILE` replays. Other arguments go to libFuzzer.
"""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["experts"]):
    from experts.errors import FrameError
    from tests.wire.parsers import ON_BYTES

CHECKS = list(ON_BYTES.values())


def run_one(data):
    """The first byte chooses the parser."""
    if data:
        with suppress(FrameError):
            CHECKS[data[0] % len(CHECKS)][0](data[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--corpus", type=Path, default=Path("build/fuzz"), help="kept from run to run")
    options, rest = parser.parse_known_args()
    options.corpus.mkdir(parents=True, exist_ok=True)
    for number, (name, (_, sound)) in enumerate(ON_BYTES.items()):
        (options.corpus / name).write_bytes(bytes([number]) + sound)
    if not any(Path(argument).is_file() for argument in rest):
        rest.append(str(options.corpus))
    limits = [f"-max_total_time={options.seconds}", "-max_len=4096", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], *limits, "-print_final_stats=1", *rest], run_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
