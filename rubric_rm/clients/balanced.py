# FORWARD
from rubric_rm.clients.loading import BalancedClient as BalancedClient
