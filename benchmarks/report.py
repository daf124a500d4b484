"""Format results as Markdown."""

import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.process import CORE_COUNT
from benchmarks.runner import BenchmarkRun, Results
from benchmarks.tables import Comparison, LimitChecks, Table


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.processor()
    system = f"{platform.system()} {platform.machine()}"
    return f"{processor}, {CORE_COUNT} cores, {system}, Python {platform.python_version()}"


def format_header(run: BenchmarkRun, results: Iterable[Results]) -> str:
    versions = {}
    for table in results:
        for result in _iter_results(table):
            versions |= result.get("versions", {})
    return "\n".join(
        [
            f"- Measured on {run.started:%Y-%m-%d}: {run.machine}.",
            f"- Versions: {', '.join(f'{name} {version}' for name, version in sorted(versions.items()))}.",
            f"- Scale {run.scale:g}, variant {run.variant}. Warm page cache, checksums on.",
            *["- Quick run: peers are not tuned, so the ratios are too high."] * run.quick,
            "- Rates are records per second. A peer's best setting is in brackets.",
        ]
    )


def format_section(table: Table, results: Results) -> str:
    default_formatter = _format_comparison if isinstance(table, Comparison) else _format_checks
    format_rows = getattr(type(table), "format_rows", default_formatter)
    header, *rows = format_rows(table, results)
    lines = [f"## {table.title}", "", table.description, ""]
    lines += ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    if dates := sorted({result["saved"] for result in _iter_results(results) if "saved" in result}):
        lines += ["", f"† Not measured in this run: saved on {', '.join(dates)}."]
    return "\n".join(lines)


def summarize_row(table: Table, row: dict[str, dict]) -> Iterator[tuple[str, str]]:
    """Yield the (result name, cell text) pairs that docs/performance.md can show for one workload."""
    if hasattr(table, "summarize_row"):
        yield from table.summarize_row(row)
    elif not isinstance(table, Comparison):
        for result in row.values():
            for item in result.get("measurements", ()):
                yield f"{table.title}: {item['label']}", f"{format_number(item['value'])} {item['unit']}"
    elif (ratio := _compute_ratio(table, row)) and all("saved" in row[peer.name] for peer in table.peers):
        rate = row[table.subject.name]["rate"]
        text = f"{format_number(1 / rate)} s" if table.in_seconds else format_number(rate)
        yield table.title, f"{text} ({format_number(ratio)}x)"


def _compute_ratio(comparison: Comparison, row: dict[str, dict]) -> float | None:
    peers = [row[peer.name] for peer in comparison.peers]
    rate, peer_rate = row[comparison.subject.name].get("rate"), max(peer.get("rate", 0) for peer in peers)
    # A peer that failed might have been the fastest, so there is no ratio without it.
    return rate / peer_rate if rate and peer_rate and not any("error" in peer for peer in peers) else None


def _iter_results(results: Results) -> Iterator[dict]:
    for row in results.values():
        yield from row.values()


def _format_comparison(comparison: Comparison, results: Results) -> Iterator[list[str]]:
    yield [
        "Workload",
        *(candidate.name for candidate in comparison.candidates),
        "Ratio",
        "Minimum / target",
        "Minimum met",
    ]
    targets = {workload.name: target for workload, target in comparison.targets.items()}
    for name, row in results.items():
        minimum, target_ratio = targets[name]
        ratio = _compute_ratio(comparison, row)
        yield [
            name,
            *(_format_rate(row[candidate.name], comparison.in_seconds) for candidate in comparison.candidates),
            f"{format_number(ratio)}x" if ratio else "-",
            f"{minimum:g} / {target_ratio:g}" if target_ratio else f"{minimum:g}",
            _format_status(ratio >= minimum) if ratio else "unknown",
        ]


def _format_checks(checks: LimitChecks, results: Results) -> Iterator[list[str]]:
    yield ["Workload", "Measure", "Value", "Limit", "Met"]
    for name, row in results.items():
        for candidate in checks.candidates:
            result = row[candidate.name]
            if "measurements" not in result:
                yield [name, candidate.name, format_missing(result), "-", "unknown"]
            for measurement in result.get("measurements", ()):
                value, unit, limit = measurement["value"], measurement["unit"], measurement["limit"]
                limit_cells = (
                    ["-", "-"] if limit is None else [f"{format_number(limit)} {unit}", _format_status(value <= limit)]
                )
                yield [
                    name,
                    measurement["label"],
                    f"{format_number(value)} {unit}{_format_saved_marker(result)}",
                    *limit_cells,
                ]


def _format_rate(result: dict, in_seconds: bool) -> str:
    if "rate" not in result:
        return format_missing(result)
    text = f"{format_number(min(result['seconds']))} s" if in_seconds else format_number(result["rate"])
    setting = ", ".join(f"{key}={value}" for key, value in result["setting"].items())
    return text + _format_saved_marker(result) + (f" ({setting})" if setting else "")


def format_missing(result: dict) -> str:
    text = result.get("unsupported") or f"**failed**: {result['error']}"
    return " ".join(text.replace("|", "/").split())[:120]


def _format_saved_marker(result: dict) -> str:
    return " †" if "saved" in result else ""


def _format_status(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def format_number(value: float) -> str:
    """Format `value` with three significant digits and no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
