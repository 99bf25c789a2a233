#!/bin/sh
# Make a video with Mochi 1. Flags given to this script replace those below.
exec radial-attn generate \
  --model genmo/mochi-1-preview \
  --prompt "A fox trots through fresh snow at sunrise" \
  --offload model \
  --output mochi.mp4 \
  "$@"
