#!/bin/sh
# Make a video with CogVideoX. Flags given to this script replace those below.
exec radial-attn generate \
  --model THUDM/CogVideoX-5b \
  --prompt "A fox trots through fresh snow at sunrise" \
  --output cogvideox.mp4 \
  "$@"
