"""One self-contained HTML page about a run, or several. Nothing here imports torch."""

from horizon.report.page import write_report

__all__ = ["write_report"]
