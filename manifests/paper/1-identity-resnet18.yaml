# fpfactory train-recognizer manifests/paper/1-identity-resnet18.yaml --out s3://BUCKET/identity
# The recognizer of the identity loss, and the real-data baseline. The paper trains on 1,600 of SD302's
# 2,000 fingers; docs/recipes.md has the ingest. Its optimiser and schedule are unpublished, so these are ours.
data: s3://BUCKET/sd302/train
validation: s3://BUCKET/sd302/validation
backbone: resnet18
embedding: 512
scale: 64
margin: 0.35
pair_weight: 0 # the paper's loss is CosFace alone
together: 1 # so a batch needs no groups of impressions
batch: 256
steps: 20000
decay_until: 20000
learning_rate: 0.002
