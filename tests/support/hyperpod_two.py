"""Made-up LLMFT and verl recipes in the layout of HyperPod recipes 2, and stand-ins for the trainers."""

from tests.support import hyperpod

_LLMFT = """
display_name: Otter facts
instance_types: [ml.p4d.24xlarge]
elastic_policy: {{is_elastic: false, max_nodes: 4}}
scale_config:
  2: {{trainer: {{num_nodes: 2}}}}
run:
  model_type: llm_finetuning_aws
  name: otter-facts
  hf_access_token: null
  results_dir: ${{base_results_dir}}/${{.name}}
trainer: {{devices: 8, num_nodes: 1}}
training_config:
  mlflow: {{run_id: '', tracking_uri: ''}}
  datasets:
    preprocessor_cfgs: {steps}
    train_data: {{file_path: '', name: '', limit: null}}
    val_data: {{file_path: '', name: ''}}
    train_val_split_ratio: 0.75
  model_config:
    model_name_or_path: otters/tiny
    model_save_name: Otter
    chat_template_key: null
    peft_config: {adapter}
  training_args:
    trainer_type: {method}
    training_dir: ''
    learning_rate: 0.01
    adam_betas: [0.9, 0.95]
    lr_scheduler: cosine
    lr_warmup_ratio: 0.1
    max_epochs: 5
    max_len: 64
    train_batch_size: 16
    micro_train_batch_size: 2
    gradient_clipping: true
    gradient_clipping_threshold: 0.5
    max_norm: 1.0
    logging_steps: 1
    save_steps: 0
    seed: 7
    strategy: {{fsdp_config: {{sharding_strategy: FULL_SHARD, cpu_offload: false}}}}
    {more}
"""

RECIPES = {
    "llmft_sft": _LLMFT.format(
        method="sft",
        steps="[{type: TrainingSFTSampleConverter}, {type: Seq2SeqTokensProcessor, ignore_prompt_labels: true}]",
        adapter="null",
        more="",
    ),
    "llmft_dpo": _LLMFT.format(
        method="dpo",
        steps="[{type: TrainingPOSampleConverter, prompt_key: ask, key_map: {chosen: good, rejected: bad}},"
        " {type: ApplyChatTemplate}, {type: TokenizeSampleDPO, max_prompt_length: 24, max_completion_length: 16}]",
        adapter="{peft_type: lora, r: 4, lora_alpha: 16, lora_dropout: 0.05, target_modules: all-linear}",
        more="beta: 0.5\n    loss_type: sigmoid\n    label_smoothing: 0.0",
    ),
    "verl_grpo": """
run: {model_type: verl, name: otter-rewards}
trainer: {num_nodes: 1}
ray_cluster:
  worker_nodes: {replicas: 1, gpu: '8', memory: 100Gi}
training_config:
  global_profiler: {tool: null}
  algorithm:
    _target_: verl.trainer.config.AlgoConfig
    adv_estimator: grpo
    use_kl_in_reward: false
    rollout_correction: {rollout_is: null, rollout_is_threshold: 3}
  custom_reward_function: {path: '', name: '', lambda_arn: ''}
  reward_model: {enable: false, reward_manager: prime}
  critic:
    rollout_n: ${oc.select:recipes.training_config.actor_rollout_ref.rollout.n,8}
  data:
    train_files: null
    val_files: null
    train_val_split_ratio: 1.0
    train_batch_size: 8
    prompt_key: prompt
    reward_fn_key: data_source
    max_prompt_length: 48
    max_response_length: 12
    filter_overlong_prompts: true
    shuffle: false
  actor_rollout_ref:
    model: {path: otters/tiny, lora_rank: 0, lora_alpha: 16}
    rollout:
      name: vllm
      'n': 4
      temperature: 1.0
      top_k: -1
      response_length: 8
      gpu_memory_utilization: 0.5
      calculate_log_probs: true
    actor:
      strategy: fsdp2
      ppo_mini_batch_size: 4
      ppo_micro_batch_size_per_gpu: 16
      ppo_epochs: 1
      clip_ratio: 0.2
      clip_ratio_low: 0.2
      clip_ratio_high: 0.28
      clip_ratio_c: 10.0
      use_kl_loss: true
      kl_loss_coef: 0.001
      kl_loss_type: low_var_kl
      loss_agg_mode: token-mean
      optim: {lr: 0.02, warmup_style: constant, lr_warmup_steps: -1, weight_decay: 0.0}
  trainer:
    nnodes: 1
    n_gpus_per_node: 8
    total_epochs: 2
    total_training_steps: null
    save_freq: 20
    resume_mode: auto
    default_local_dir: /opt/ml/model
""",
    "verl_sft": """
run: {model_type: verl, name: otter-chats}
trainer: {num_nodes: 1, devices: 8}
training_config:
  data: {train_files: null, messages_key: turns, train_batch_size: 32, micro_batch_size_per_gpu: 8, truncation: right}
  engine: {strategy: fsdp2, seed: 3}
  model: {path: otters/tiny, lora_rank: 8, lora_alpha: 4, target_modules: '.*(q|v)_proj'}
  optim: {lr: 0.0002, lr_scheduler_type: cosine, min_lr_ratio: 0.1, lr_warmup_steps: 10}
  trainer: {nnodes: 1, n_gpus_per_node: 8, total_epochs: 3, save_freq: after_each_epoch, default_local_dir: ''}
""",
}

STAND_IN = """
import json, os, sys
import hydra
from omegaconf import OmegaConf

@hydra.main(config_path="config", config_name="its_own_default", version_base=None)
def main(config):
    names = ("WORLD_SIZE", "TRAIN_FILES", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES")
    seen = {
        "config": OmegaConf.to_container(config, resolve=True),
        "arguments": sys.argv[1:],
        "env": {name: os.environ[name] for name in names if name in os.environ},
    }
    if "RAY_ADDRESS" in os.environ:
        import ray

        ray.init(num_cpus=None)
        seen["ray"] = {"nodes": len(ray.nodes()), "gpus": ray.cluster_resources().get("GPU")}
    with open(f"{os.environ['LAUNCHER_OUTPUT_DIR']}/rank-{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump(seen, file)

main()
"""

CONFIG = "recipes.training_config"


def collection(launcher):
    for name, text in RECIPES.items():
        launcher.write(f"recipes_collection/recipes/fine-tuning/otter/{name}.yaml", text)
    return hyperpod.collection(launcher)


def image(launcher):
    """The override that makes the stand-ins importable under the trainers' names, as an image would."""
    for module in ("amzn_awsllm_fine_tuning/train_hp", "verl/trainer/main_ppo"):
        launcher.write(f"image/{module}.py", STAND_IN)
    return f"env_vars.PYTHONPATH={launcher.folder / 'image'}"


def command_line(name, model="/fsx/model", data="/fsx/train.jsonl", output=""):
    """The overrides in the style of their scripts, where some shell variables are not set."""
    if name.startswith("llmft"):
        return (
            f"recipes=fine-tuning/otter/{name}",
            f"{CONFIG}.model_config.model_name_or_path={model}",
            f"{CONFIG}.model_config.model_save_name=Otter-2",
            f"{CONFIG}.training_args.training_dir={output}",
            f"{CONFIG}.datasets.train_data.file_path={data}",
            f"{CONFIG}.datasets.val_data.file_path=",
            *("+cluster.container_mounts.0=", "git.use_default=false"),
            "git.entry_module=amzn_awsllm_fine_tuning.train_hp",
        )
    return (
        *(f"recipes=fine-tuning/otter/{name}", "run.name=from-the-top"),
        f"++{CONFIG}.trainer.default_local_dir={output}",
        f"++{CONFIG}.data.train_files={data}",
        f"++{CONFIG}.data.val_files=",
        f"++{CONFIG}.{'actor_rollout_ref.' if name == 'verl_grpo' else ''}model.path={model}",
        f"++{CONFIG}.critic.model.path=",
    )
