#!/bin/sh
# Make a video with Wan 2.1. Flags given to this script replace those below.
exec radial-attn generate \
  --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers \
  --prompt "A fox trots through fresh snow at sunrise" \
  --negative-prompt "blurry, washed out, overexposed, frozen, flickering, compression artefacts, captions, watermark, deformed hands, deformed face, extra limbs, cluttered background" \
  --output wan2.1.mp4 \
  "$@"
