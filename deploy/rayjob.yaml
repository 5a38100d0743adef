# kubectl apply -f deploy/rayjob.yaml
# A million fingers on KubeRay 1.6 or later. Replace BUCKET, and IMAGE with one built from deploy/Dockerfile.
# The secret `s3` holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, unless it is AWS, AWS_ENDPOINT_URL.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fpfactory-million
spec:
  entrypoint: fpfactory generate /home/ray/checkout/manifests/million.yaml --gpus 8 --out s3://BUCKET/million
  backoffLimit: 3 # a new attempt resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token} # KubeRay creates the token; without one the head exits at start
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              envFrom: [{secretRef: {name: s3}}]
              resources: {limits: {cpu: 2, memory: 8Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: IMAGE
                envFrom: [{secretRef: {name: s3}}]
                resources: {limits: {cpu: 8, memory: 24Gi, nvidia.com/gpu: 1}}
