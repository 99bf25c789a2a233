#!/bin/sh
# Animate a picture with Wan 2.2 in four steps, from the files of ComfyUI's template. Give the picture as --image.
# Set COMFYUI_MODELS to ComfyUI's `models` folder to use the files there; otherwise they are downloaded.
# Flags given to this script replace those below, and its LoRAs are added to these.
files=${COMFYUI_MODELS:-hf://Comfy-Org/Wan_2.2_ComfyUI_Repackaged/split_files}
encoders=${COMFYUI_MODELS:-hf://Comfy-Org/Wan_2.1_ComfyUI_repackaged/split_files}
exec radial-attn generate \
  --model Wan-AI/Wan2.2-I2V-A14B-Diffusers \
  --transformer "$files/diffusion_models/wan2.2_i2v_high_noise_14B_fp8_scaled.safetensors" \
  --transformer-2 "$files/diffusion_models/wan2.2_i2v_low_noise_14B_fp8_scaled.safetensors" \
  --lora "$files/loras/wan2.2_i2v_lightx2v_4steps_lora_v1_high_noise.safetensors" \
  --lora-2 "$files/loras/wan2.2_i2v_lightx2v_4steps_lora_v1_low_noise.safetensors" \
  --text-encoder "$encoders/text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors" \
  --vae "$files/vae/wan_2.1_vae.safetensors" \
  --prompt "The scene comes to life, and the camera moves slowly closer" \
  --steps 4 --guidance 1 --scheduler euler --flow-shift 5 \
  --quality balanced \
  --offload group --vae-dtype bfloat16 \
  --output wan2.2-4step-i2v.mp4 \
  "$@"
