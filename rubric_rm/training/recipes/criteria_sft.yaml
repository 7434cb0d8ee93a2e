version: 1
description: A small judge's cold start, on a folder from `prepare-traces`. Start it from a `grader_token` model.
extends: grader_token
flags:
  adam.lr: 1e-4
  train.batch_size: 8
  train.micro_batch_size: 8
cpu:
  train.micro_batch_size: 8
  data.max_samples: 8000
