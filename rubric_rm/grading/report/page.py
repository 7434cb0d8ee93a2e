# FORWARD
from rubric_rm.grading.report import REPORT_FILE as REPORT_FILE
from rubric_rm.grading.report import ReportPage as ReportPage
