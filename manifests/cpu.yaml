# fpfactory run manifests/cpu.yaml
# The whole chain at a size for two cores, with no outside data. Procedural prints stand in for real ones,
# and every training is far too short to be useful. your-prints.yaml is the same chain in earnest.
out: out/cpu
defaults:
  train-recognizer: {validation: $prints/validation, batch: 48, steps: 400, decay_until: 400, warmup_steps: 40}
  evaluate: {dataset: $prints/test}
stages:
  stand-ins: {job: generate, generators: procedural, identities: 150, impressions: 4, seed: 7200001, hardship: 0}
  scans: {job: unpack, dataset: $stand-ins}
  prints: {job: ingest, source: $scans, split: [60, 15, 25]}
  identity: {job: train-recognizer, data: $prints/train}
  sweep: {job: train-generator, arch: ridge, data: $prints/train, recognizer: $identity, w_app: [1, 20], steps: 150}
  mix: {job: generate, generators: [$sweep/w1, $sweep/w20], identities: 400, impressions: 3} # add enhance: finger-unet
  audit: {job: audit, dataset: $mix, real: $prints/train, sample: 60, clean: true}
  synthetic: {job: train-recognizer, data: $audit/clean}
  score-identity: {job: evaluate, model: $identity}
  score-synthetic: {job: evaluate, model: $synthetic}
