# Pretrains ViT-H/14 on ImageNet-21k with the known remedies for loss spikes. The method is not the
# ViT paper's, so there is no published result, and this recipe has not been run at full scale.
#
#   deepspeed launch/pretrain.sh h14_stable data.root=DATASET
#
# Until its cooldown begins, you can lengthen the run by raising train.epochs.
base: h14_i21k
model:
  qk_norm: true  # Keeps the attention logits from growing (ViT-22B, arXiv 2302.05442).
train:
  betas: [0.9, 0.95]  # The second moment then keeps up with the gradients (arXiv 2304.13013).
  eps: 1e-15  # Far below a large model's gradients (arXiv 2309.14322).
  clip: 1.0
  lr: 8e-4  # This and the schedule are ViT-g's (arXiv 2106.04560).
  schedule: rsqrt
  cooldown_steps: 50000
  final_lr: 0
spikes:
  action: rollback
