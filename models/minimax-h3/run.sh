#!/bin/sh
# Make a video with MiniMax-H3. Flags given to this script replace those below.
exec radial-attn generate \
  --model MiniMaxAI/MiniMax-H3 \
  --prompt "A fox trots through fresh snow at sunrise. The snow crunches under its paws." \
  --offload model \
  --output minimax-h3.mp4 \
  "$@"
