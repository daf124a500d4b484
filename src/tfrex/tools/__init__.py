"""What the `tfrex` command does, as functions. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "tools.diff_sources": ["DiffResult", "diff"],
    "tools.copy_records": ["CopyResult", "repair", "reshard"],
    "tools.count_records": ["CountResult", "count"],
    "tools.describe_schema": ["SchemaDescription", "schema"],
    "tools.index_files": ["index"],
    "tools.list_records": ["Record", "cat", "head", "head_json"],
    "tools.compute_stats": ["stats"],
    "stats.results": ["Stats"],
    "tools.verify_files": ["VerificationResult", "verify"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from tfrex.stats.results import Stats as Stats
    from tfrex.tools.compute_stats import stats as stats
    from tfrex.tools.copy_records import CopyResult as CopyResult
    from tfrex.tools.copy_records import repair as repair
    from tfrex.tools.copy_records import reshard as reshard
    from tfrex.tools.count_records import CountResult as CountResult
    from tfrex.tools.count_records import count as count
    from tfrex.tools.describe_schema import SchemaDescription as SchemaDescription
    from tfrex.tools.describe_schema import schema as schema
    from tfrex.tools.diff_sources import DiffResult as DiffResult
    from tfrex.tools.diff_sources import diff as diff
    from tfrex.tools.index_files import index as index
    from tfrex.tools.list_records import Record as Record
    from tfrex.tools.list_records import cat as cat
    from tfrex.tools.list_records import head as head
    from tfrex.tools.list_records import head_json as head_json
    from tfrex.tools.verify_files import VerificationResult as VerificationResult
    from tfrex.tools.verify_files import verify as verify
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tfrex.tools' has no attribute {name!r}")
        return getattr(import_module(f"tfrex.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
