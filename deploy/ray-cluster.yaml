# ray up deploy/ray-cluster.yaml
# A head that only coordinates, and from 0 to 16 spot GPU workers. Replace:
#   IMAGE                 with one built from deploy/Dockerfile, in a registry from which the nodes can pull;
#   AMI_ID                with the region's Ubuntu image that has Docker, NVIDIA's container toolkit and a driver for
#                         CUDA 13, such as AWS's Deep Learning Base AMI;
#   WORKER_PROFILE_ARN    with an instance profile whose role has deploy/s3-policy.json;
#   HEAD_PROFILE_ARN      with one whose role also has AmazonEC2FullAccess and deploy/head-policy.json. The latter
#                         grants iam:PassRole on WORKER_ROLE_ARN, the workers' role, which starting a worker requires.
# `ray up` copies your Ray token to every node, and creates ~/.ray/auth_token if you have none.
cluster_name: fpfactory
max_workers: 16
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: IMAGE
  container_name: ray
# The image has everything. Ray's default commands would install other releases over it.
setup_commands: []
head_setup_commands: []
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_ID
      IamInstanceProfile: {Arn: HEAD_PROFILE_ARN}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: AMI_ID
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Arn: WORKER_PROFILE_ARN}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
