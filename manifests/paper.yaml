# fpfactory run manifests/paper.yaml --input sd302=FOLDER --out s3://BUCKET/paper
# The FPGAN-Control paper, for a GPU cluster. Run it from the project's folder, where the stages' recipes lie.
inputs: {sd302: null}
defaults:
  train-recognizer: {validation: $real/validation}
  train-generator: {data: $real/train, recognizer: $identity}
  evaluate: {dataset: $real/test}
stages:
  real: {job: ingest, source: $sd302, dpi: 500, split: [80, 5, 15]}
  identity: {job: train-recognizer, recipe: manifests/paper/1-identity-resnet18.yaml, data: $real/train}
  score-identity: {job: evaluate, model: $identity}
  fpgc: {job: train-generator, recipe: manifests/paper/2-generators.yaml}
  mix: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: [$fpgc/w1, $fpgc/w20]}
  # As in the paper, every recognizer trains on uncleaned data. The cleaned copy of the mix is the one to share.
  audit: {job: audit, dataset: $mix, real: $real/train, clean: true, gpus: 0}

  # The backbones, on the mix
  resnet18: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: resnet18}
  score-resnet18: {job: evaluate, model: $resnet18}
  resnet34: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: resnet34}
  score-resnet34: {job: evaluate, model: $resnet34}
  resnet50: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: resnet50}
  score-resnet50: {job: evaluate, model: $resnet50}
  resnet101: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: resnet101}
  score-resnet101: {job: evaluate, model: $resnet101}
  mobilenetv2_050: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: mobilenetv2_050}
  score-mobilenetv2_050: {job: evaluate, model: $mobilenetv2_050}
  mobilenetv2_100: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: mobilenetv2_100}
  score-mobilenetv2_100: {job: evaluate, model: $mobilenetv2_100}
  efficientnetv2_s: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $mix, backbone: efficientnetv2_s}
  score-efficientnetv2_s: {job: evaluate, model: $efficientnetv2_s}

  # Each w_app alone
  w0-data: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: $fpgc/w0}
  w0: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $w0-data}
  score-w0: {job: evaluate, model: $w0}
  w0_5-data: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: $fpgc/w0.5}
  w0_5: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $w0_5-data}
  score-w0_5: {job: evaluate, model: $w0_5}
  w1-data: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: $fpgc/w1}
  w1: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $w1-data}
  score-w1: {job: evaluate, model: $w1}
  w5-data: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: $fpgc/w5}
  w5: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $w5-data}
  score-w5: {job: evaluate, model: $w5}
  w20-data: {job: generate, recipe: manifests/paper/3-mix.yaml, generators: $fpgc/w20}
  w20: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $w20-data}
  score-w20: {job: evaluate, model: $w20}

  # A plain StyleGAN2
  plain: {job: train-generator, recipe: manifests/paper/5-baseline-generator.yaml}
  baseline-data: {job: generate, recipe: manifests/paper/6-baseline-data.yaml, generators: $plain}
  baseline: {job: train-recognizer, recipe: manifests/paper/4-backbones.yaml, data: $baseline-data}
  score-baseline: {job: evaluate, model: $baseline}
