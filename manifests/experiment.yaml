# fpfactory run manifests/experiment.yaml --input fit=CSV --input validation=CSV --input test=CSV --out out/experiment
# What training data is worth, at a budget for one core. docs/experiment.md adds seeds and compares the results.
inputs: {fit: null, validation: null, test: null}
defaults:
  ingest: {check_labels: false}
  generate: {generators: [ridge-w1, ridge-w20], identities: 600, impressions: 4, seed: 7100001, truth: true, size: 256}
  train-recognizer:
    backbone: steered
    batch: 24
    together: 4
    steps: 300
    decay_until: 300
    warmup_steps: 20
    average_steps: 15
    window: 64
stages:
  fit-prints: {job: ingest, source: $fit}
  validation-prints: {job: ingest, source: $validation}
  test-prints: {job: ingest, source: $test}
  generators: {job: train-generator, arch: ridge, data: $fit-prints, w_app: [1, 20]}

  procedural-data: {job: generate, generators: procedural}
  w1-data: {job: generate, generators: ridge-w1}
  w20-data: {job: generate, generators: ridge-w20}
  mix-data: {job: generate}
  fitted-data: {job: generate, generators: [$generators/w1, $generators/w20]}
  enhanced-data: {job: enhance, source: $mix-data}
  plain-data: {job: generate, truth: false, size: 384}

  # With truth: the steered network
  procedural: {job: train-recognizer, data: $procedural-data}
  w1: {job: train-recognizer, data: $w1-data}
  w20: {job: train-recognizer, data: $w20-data}
  mix: {job: train-recognizer, data: $mix-data}
  fitted: {job: train-recognizer, data: $fitted-data}
  enhanced: {job: train-recognizer, data: $enhanced-data}

  # From identity numbers alone: the narrow network, which takes about as long for twice the images
  real: {job: train-recognizer, data: $fit-prints, backbone: narrow, batch: 48, together: 3}
  no-truth: {job: train-recognizer, data: $plain-data, backbone: narrow, batch: 48, together: 3}

  score: {job: evaluate, model: $mix, dataset: $validation-prints, impostor_pairs: 10000}
