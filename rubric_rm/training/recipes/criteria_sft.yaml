version: 1
description: A small judge's cold start, on a folder from `prepare-traces`. Start it from a `grader_token` model.
extends: grader_token
flags:
  adam.lr: 7e-5
  adam.betas: [0.6, 0.95]
  train.batch_size: 16
  train.micro_batch_size: 16
cpu:
  train.micro_batch_size: 16
