"""All that runs inside OpenRLHF's processes. `table.yaml` lists where it enters."""

# The shared pass holds this many logits at a time, which is 1 GiB in float32.
LOGITS_AT_ONCE = 2**28
