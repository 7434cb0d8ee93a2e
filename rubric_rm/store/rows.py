# FORWARD
from rubric_rm.store.folder import Rows as Rows
