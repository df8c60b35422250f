import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, type BaseMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { z } from "zod";

/**
 * Refunds each amount that the user names, and hands a request that begins with "delegate" to a subagent. As some
 * models do, it numbers its calls afresh in each turn.
 */
class RefundModel extends BaseChatModel {
  override bindTools = () => this;

  _llmType() {
    return "scripted";
  }

  async _generate(messages: BaseMessage[]) {
    const { type, text } = messages.at(-1) as BaseMessage;
    const note = "half \ud83d, \\ud83d and \0";
    const calls = text.startsWith("delegate")
      ? [{ name: "task", args: { description: text.slice(9), subagent_type: "general-purpose" } }]
      : (text.match(/\d+/g) ?? []).map((amount) => ({ name: "refund", args: { amount: Number(amount), note } }));
    const tool_calls = calls.map((call, index) => ({ ...call, id: `call_${index}` }));
    const message = new AIMessage(type === "human" ? { content: "", tool_calls } : "Done \udc00\0.");
    return { generations: [{ text: message.text, message }] };
  }
}

/** An agent's model and tools. `paid` gets each refund that really ran, as its thread and amount; 666 fails. */
export function refundParts() {
  const paid: string[] = [];
  const refund = tool(
    ({ amount }, { configurable }) => {
      if (amount === 666) throw new Error("no funds");
      paid.push(`${configurable?.thread_id} ${amount}`);
      return `paid ${amount}`;
    },
    { name: "refund", schema: z.object({ amount: z.number(), note: z.string().optional() }) },
  );
  return { parts: { model: new RefundModel({}), tools: [refund] }, paid };
}
