# A Ray cluster with this checkout installed, on machines that you reach by SSH. Change the
# addresses and credentials, then run `ray up cluster.yaml` in this folder.
# docs/guides/cluster.md says what the machines need, and what is exposed.

cluster_name: maiaray

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]

# Ray copies this key to the head, which sets up the workers. Use one made for this cluster.
auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/maiaray_cluster

auth_mode: token

file_mounts:
  ~/maiaray-source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

# Only the head compiles. Workers get its wheel, and its versions of Ray and the other packages.
cluster_synced_files: [~/maiaray-wheel]

setup_commands:
  - python3 -m venv ~/maiaray-venv
  # `ray exec` and `ray down` look for their commands on the shell's path.
  - grep -qs maiaray-venv ~/.bashrc || echo 'source ~/maiaray-venv/bin/activate' >> ~/.bashrc

head_setup_commands:
  - rm -rf ~/maiaray-wheel ~/maiaray-source/build
  - ~/maiaray-venv/bin/pip wheel --no-deps --wheel-dir ~/maiaray-wheel ~/maiaray-source
  # pip would keep an older build that has the same version number.
  - &uninstall ~/maiaray-venv/bin/pip uninstall --yes maiaray
  - ~/maiaray-venv/bin/pip install "$(ls ~/maiaray-wheel/*.whl)[cluster]"
  - ~/maiaray-venv/bin/pip freeze --exclude maiaray > ~/maiaray-wheel/versions.txt

worker_setup_commands:
  - *uninstall
  - >-
    ~/maiaray-venv/bin/pip install --constraint ~/maiaray-wheel/versions.txt
    "$(ls -t ~/maiaray-wheel/*.whl | head -n 1)[cluster]"

# The variables stop Ray's usage reports, one of which it sends even when they are off. Each node
# takes the address at which SSH reached it. The head has ~/ray_bootstrap_config.yaml from `ray up`,
# and so does not ask cloud metadata addresses who hosts it.
head_start_ray_commands:
  - ~/maiaray-venv/bin/ray stop
  # Without --num-cpus=0, the head holds chips too. Ray 2.61's newer autoscaler leaves one of the
  # listed workers unstarted, so the older is chosen.
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 RAY_enable_autoscaler_v2=0
    ~/maiaray-venv/bin/ray start --head --port=6379 --num-cpus=0
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d ' ' -f 3)"
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/maiaray-venv/bin/ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
    ~/maiaray-venv/bin/ray start --address=$RAY_HEAD_IP:6379
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d ' ' -f 3)"
