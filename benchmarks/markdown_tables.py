"""Prints the tables of the docs."""

from jaxols.timing import race, seconds


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def ms(seconds):
    return "" if seconds is None else f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def compare(case, ours, peers, budget=2):
    """A peer that takes seconds is run once."""
    first = seconds(ours)
    times = {name: seconds(peer) for name, peer in peers.items()}
    times |= race({"jaxols": ours} | {name: peer for name, peer in peers.items() if times[name] < 2.5}, budget)
    best = min(peers, key=times.get)
    row(case, ms(times["jaxols"]), f"{first:.1f}", best, ms(times[best]), f"{times[best] / times['jaxols']:.1f}")


def comparisons(title):
    header(title, "case", "jaxols (ms)", "first call (s)", "fastest peer", "peer's (ms)", "speed-up")
