// Usage: node ai_sdk.js PROVIDER URL MODEL INSTRUCTIONS TASK

import { readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL, model, system, prompt] = process.argv.slice(2);
const create = { responses: createOpenAI, messages: createAnthropic, chat: createOpenAICompatible };

const result = streamText({
  model: create[provider]({ name: "shoal", baseURL, apiKey: "made-up" })(model),
  system,
  prompt,
  temperature: 0,
  providerOptions: {
    openai: { parallelToolCalls: false },
    anthropic: { disableParallelToolUse: true },
    shoal: { parallel_tool_calls: false },
  },
  stopWhen: stepCountIs(6),
  onError: ({ error }) => {
    console.error(error);
    process.exit(1);
  },
  tools: {
    read_file: tool({
      description: "Returns a file's text.",
      inputSchema: z.object({ path: z.string() }),
      execute: ({ path }) => readFileSync(basename(path), "utf8"),
    }),
    write_file: tool({
      description: "Replaces a file's text.",
      inputSchema: z.object({ path: z.string(), text: z.string() }),
      execute: ({ path, text }) => writeFileSync(basename(path), text) ?? "Written.",
    }),
  },
});
console.log(await result.text);
