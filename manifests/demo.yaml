# fpfactory generate manifests/demo.yaml
# 100 fingers from the bundled generators.
out: out/demo
identities: 100
impressions: 11
