# fpfactory train-recognizer manifests/paper/4-backbones.yaml --backbone NAME --out s3://BUCKET/recognizers/NAME
# Run it for each NAME: resnet18, resnet34, resnet50, resnet101, mobilenetv2_050, mobilenetv2_100 and
# efficientnetv2_s. The paper reports 92.4% TAR at FAR 0.1% for resnet18, against 90.8% from real data.
data: s3://BUCKET/mix
validation: s3://BUCKET/sd302/validation
backbone: resnet18
first_subsampling: false # true gives the ablation of the paper's table 2
embedding: 512
scale: 64
margin: 0.35
pair_weight: 0 # the paper's loss is CosFace alone
together: 1 # so a batch needs no groups of impressions
batch: 256
steps: 80000
decay_until: 80000
learning_rate: 0.002
snapshot_every: 2000
