# FORWARD
from rubric_rm.clients.local.shared_prefix import pack_weights as pack_weights
