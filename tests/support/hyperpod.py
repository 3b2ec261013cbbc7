"""A made-up team's setup in the layout of SageMaker HyperPod recipes, and a stand-in for the trainers."""

import subprocess

FILES = {
    "config.yaml": """
defaults:
  - _self_
  - cluster: slurm
  - recipes: fine-tuning/llama/support_bot
  - override hydra/job_logging: stdout
hydra: {run: {dir: .}, output_subdir: null}
training_config: ${hydra:runtime.choices.recipes}
cluster_type: slurm
instance_type: ml.p4d.24xlarge
debug: False
container:
base_results_dir:
wandb_api_key_file:
wandb_api_bcp_secret_key:
env_vars: {TEAM: otters}
git: {repo_url_or_path: , branch: , commit: , token: , entry_script: , update_adapter: false, use_default: True}
""",
    "cluster/slurm.yaml": """
job_name_prefix: otters-
mem: 0
exclusive: True
stderr_to_stdout: True
slurm_create_submission_file_only: False
srun_args:
container_mounts: [null]
slurm_docker_cfg: {docker_args: , post_launch_commands: }
""",
    "cluster/k8s.yaml": """
namespace: otters
restartPolicy: Never
pullPolicy: IfNotPresent
cleanPodPolicy:
annotations:
label_selector:
volumes:
persistent_volume_claims: [null]
""",
    "cluster/sm_jobs.yaml": """
sm_jobs_config:
  wait: False
  output_path: s3://otters/runs
  recipe_overrides:
  additional_estimator_kwargs: {max_run: 7200, enable_remote_debug: True}
  tensorboard_config: {output_path: , container_logs_path: }
  inputs:
    file_system: {id: , type: , directory_path: }
    s3: {train: , val: }
""",
    "recipes/fine-tuning/llama/support_bot.yaml": """
run:
  model_type: hf
  name: support-bot
  time_limit: 4:00:00
  results_dir: ${base_results_dir}/${.name}
trainer: {num_nodes: 2, devices: 8, precision: bf16}
exp_manager:
  exp_dir: /shared/bot
  checkpoint_dir: ${recipes.exp_manager.exp_dir}/saved
model:
  shard_degree: 16
  precision: ${training.trainer.precision}
  hf_access_token:
  num_key_value_heads: 2
  eos_token: <|the end of it|>
  optim: {lr: 3e-4, betas: [0.8, 0.9]}
  data: {val_dir: }
unheard_of: {list: [1, yes, '007', {deep: null}]}
""",
    "recipes/training/llama/on_neuron.yaml": """
run: {model_type: neuron-hf, name: on-neuron, compile: 0}
trainer: {num_nodes: 2, devices: 32}
distributed_strategy: {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 2}
data: {global_batch_size: 64, micro_batch_size: 2}
""",
    "recipes/training/t5/on_nemo.yaml": """
run:
  name: on-nemo
  results_dir: ${base_results_dir}/${.name}
trainer: {num_nodes: 3, devices: 8}
exp_manager:
  explicit_log_dir: ${training.run.results_dir}/log
model:
  tensor_model_parallel_size: 4
  micro_batch_size: 2
  global_batch_size: 48
  tokens: ${multiply:${training.model.global_batch_size},512}
""",
    "script.yaml": """
defaults: [{override hydra/job_logging: stdout}]
training_cfg:
  entry_script:
  run: {name: own-script, nodes: 3, ntasks_per_node: 4}
cluster:
  cluster_type: slurm
  instance_type: g5.12xlarge
  cluster_config: {job_name_prefix: own_, srun_args: , slurm_create_submission_file_only: False}
base_results_dir:
container:
container_mounts: [null]
slurm_docker_cfg: {docker_args: , post_launch_commands: }
""",
}

HYDRA_TRAINER = """
import hashlib, json, os
import hydra
from omegaconf import OmegaConf

@hydra.main(config_path="conf", config_name="its_own_default", version_base="1.2")
def main(config):
    import in_src
    seen = OmegaConf.to_container(config, resolve=True)
    print("my token is", config.model.hf_access_token)
    seen["model"]["hf_access_token"] = hashlib.sha256(config.model.hf_access_token.encode()).hexdigest()
    env = {name: os.environ.get(name) for name in ("WORLD_SIZE", "SLURM_NTASKS", "TEAM")}
    with open(f"{os.environ['LAUNCHER_OUTPUT_DIR']}/rank-{os.environ['RANK']}.json", "w") as file:
        json.dump({"config": seen, "env": env}, file)

main()
"""


def collection(launcher):
    for name, text in FILES.items():
        launcher.write(f"recipes_collection/{name}", text)
    return launcher.folder / "recipes_collection"


def repository(launcher, files):
    for name, text in files.items():
        launcher.write(f"trainer/{name}", text)
    git = ["git", "-C", launcher.folder / "trainer", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "A trainer"]):
        subprocess.run([*git, *words], check=True)
    return launcher.folder / "trainer"
