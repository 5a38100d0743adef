# ray job submit --runtime-env deploy/runtime-env.yaml -- jobs/generate.py ...
# For a cluster that has Ray but not fpfactory's libraries. The code comes from the working directory.
# Each node installs several GB before its first task, so prefer the Dockerfile's image.
working_dir: .
config:
  setup_timeout_seconds: 3600 # installing torch can exceed the default of 600
pip:
  - boto3>=1.45,<2
  - fsspec>=2027.1
  - isal>=1.9,<2
  - jinja2>=3.1,<4
  - matplotlib>=3.11,<4
  - nbis-py>=0.1.3,<0.2
  - numpy>=2.6,<3
  - opencv-python-headless>=5.1,<6
  - parse>=1.22,<2
  - pillow>=13.1
  - pyarrow>=27.0
  - pydantic-settings>=2.17,<3
  - pydantic>=2.14,<3
  - pyyaml>=6.0,<7
  - safetensors>=0.8,<1
  - tenacity>=9.3,<10
  - tensorboardx>=2.6,<3
  - threadpoolctl>=3.8,<4
  - timm>=1.1,<2
  - torch>=2.16,<3
  - webdataset>=1.0.2,<2
