// Vercel's AI SDK. `five_turns.py` says what it reads and prints.
const { createInterface } = require("node:readline");
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const mode = process.argv[2];
const read = tool({
  description: "Read a file.",
  // Not in the order in which the model writes them.
  inputSchema: z.object({ lines: z.number(), path: z.string() }),
  execute: async ({ path, lines }) => `${lines} lines of ${path}`,
});

async function main() {
  const messages = [];
  for await (const line of createInterface({ input: process.stdin })) {
    const { url, system, question } = JSON.parse(line);
    const openai = createOpenAI({ baseURL: url, apiKey: "k" });
    messages.push({ role: "user", content: question });
    const result = await (mode.includes("streamed") ? streamText : generateText)({
      model: mode.includes("chat") ? openai.chat("scripted") : openai("scripted"),
      system,
      messages,
      tools: { read },
      stopWhen: stepCountIs(2),
      providerOptions: mode.includes("stateless") ? { openai: { store: false } } : undefined,
    });
    messages.push(...(await result.response).messages);
    console.log(JSON.stringify(await result.text));
  }
}

main();
