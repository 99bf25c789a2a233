#!/bin/sh
# Make a video with Wan 2.2 in four steps, for a 24 GB card. Flags given to this script replace those below, and
# its LoRAs are added to these.
experts=hf://QuantStack/Wan2.2-T2V-A14B-GGUF
lightning=Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V2.0
exec radial-attn generate \
  --model Wan-AI/Wan2.2-T2V-A14B-Diffusers \
  --transformer $experts/HighNoise/Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf \
  --transformer-2 $experts/LowNoise/Wan2.2-T2V-A14B-LowNoise-Q4_K_M.gguf \
  --lora lightx2v/Wan2.2-Lightning --lora-name $lightning/high_noise_model.safetensors \
  --lora-2 lightx2v/Wan2.2-Lightning --lora-2-name $lightning/low_noise_model.safetensors \
  --prompt "A fox trots through fresh snow at sunrise" \
  --steps 4 --guidance 1 --scheduler euler --flow-shift 5 \
  --quality balanced \
  --offload group --vae-dtype bfloat16 \
  --output wan2.2-4step.mp4 \
  "$@"
