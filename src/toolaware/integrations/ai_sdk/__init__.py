"""A turn in the terms of the Vercel AI SDK's `useChat`. `chat_router` serves it."""
