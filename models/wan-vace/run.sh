#!/bin/sh
# Make a video with Wan VACE. Flags given to this script replace those below.
exec radial-attn generate \
  --model Wan-AI/Wan2.1-VACE-1.3B-diffusers \
  --prompt "A fox trots through fresh snow at sunrise" \
  --negative-prompt "blurry, washed out, overexposed, frozen, flickering, compression artefacts, captions, watermark, deformed hands, deformed face, extra limbs, cluttered background" \
  --output wan-vace.mp4 \
  "$@"
