# fm-lightning run config, format 1
# lightning.pytorch==2.6.6
seed_everything: 0
model:
  class_path: fm_lightning.FM
  init_args:
    rank: 4
    learning_rate: 0.05
    l2_linear: 0.002
    l2_factors: 0.005
    backend: auto
data:
  class_path: fm_lightning.Table
  init_args:
    path: generated_monday.csv
    label: price
    positive: null
    task: regression
    fields:
      item: categorical
      seen at_hour:
        kind: hour
        column: seen at
      seen at_weekday:
        kind: weekday
        column: seen at
      tags: list
      user_id: categorical
    ignore:
    - w
    - clicked
    - request
    weight: null
    val_path: null
    test_path: null
    negative_rate: 1.0
    group_by: null
    batch_size: 64
    split: time
    split_by: seen at
    decimal: null
    date_format: null
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
name: fm_regression
warm_start: null
save_minutes: 5
patience: 3
ckpt_path: null
