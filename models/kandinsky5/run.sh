#!/bin/sh
# Make a video with Kandinsky 5. Flags given to this script replace those below.
exec radial-attn generate \
  --model kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers \
  --prompt "A fox trots through fresh snow at sunrise" \
  --offload model \
  --output kandinsky5.mp4 \
  "$@"
