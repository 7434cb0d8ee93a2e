# FORWARD
from rubric_rm.cli.measure import show_findings as show_findings
