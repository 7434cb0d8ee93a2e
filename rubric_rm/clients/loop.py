# FORWARD
from rubric_rm.clients.base import client_loop as client_loop
from rubric_rm.clients.base import on_client_loop as on_client_loop
from rubric_rm.clients.base import run_sync as run_sync
