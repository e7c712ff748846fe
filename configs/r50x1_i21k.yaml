# Pretrains the ResNet baseline, BiT-R50x1, on ImageNet-21k. It uses the ViTs' optimizer and
# schedule.
#
#   deepspeed launch/pretrain.sh r50x1_i21k data.root=DATASET
#
# There is no published result, because the paper pretrains its ResNets on the private JFT-300M
# dataset.
#
# For the paper's other ResNets, set model.name to R50x2, R101x1, R152x1, R152x2 or R200x3.
base: b16_i21k
model:
  name: R50x1
  dropout: 0
train:
  micro_batch_size: 128
