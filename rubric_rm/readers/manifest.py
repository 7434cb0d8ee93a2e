# FORWARD
from rubric_rm.readers.sources import MANIFEST_FILE as MANIFEST_FILE
from rubric_rm.readers.sources import MANIFEST_VERSION as MANIFEST_VERSION
from rubric_rm.readers.sources import read_manifest as read_manifest
