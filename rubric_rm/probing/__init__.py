"""What a policy could exploit in a judge, found before it does."""

from rubric_rm.probing.results import Findings, Rate
from rubric_rm.probing.run import probe

__all__ = ["Findings", "Rate", "probe"]
