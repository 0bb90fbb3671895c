"""Hold a script under `trainsweep train` against the same script cured by hand.

    python scripts/check_waste.py --settings tuned/best.toml -- python padded_text.py 5

The script must take --by-hand, and print `rate R loss L` after each epoch. The two take turns, and
each run counts with its median epoch after the first.
"""

import argparse
import re
import subprocess
import sys
from statistics import median

LEAST_SHARE = 0.9


def rate_and_loss(command: list[str]) -> tuple[float, str]:
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    epochs = re.findall(r"^rate (\S+) loss (\S+)", printed, re.M)
    return median(float(rate) for rate, _ in epochs[1:]), epochs[-1][1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", required=True, help="the best.toml of its tuning")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("command", nargs="+")
    given, shares = parser.parse_args(), []
    train = [sys.executable, "-m", "trainsweep", "train", "--settings", given.settings, "--"]
    for _ in range(given.pairs):
        by_hand, their_loss = rate_and_loss([*given.command, "--by-hand"])
        ours, loss = rate_and_loss([*train, *given.command])
        shares.append(ours / by_hand)
    print(f"train / by hand: {median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})")
    print(f"final loss: {loss}, and {their_loss} by hand")
    return int(median(shares) < LEAST_SHARE or loss != their_loss)


if __name__ == "__main__":
    sys.exit(main())
