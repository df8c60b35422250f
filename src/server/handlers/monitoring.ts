import { METRICS_TYPE } from "../../monitoring/monitor.js";
import { jsonReply, reply } from "../replies.js";
import type { Handlers } from "./call.js";

export const monitoringHandlers = {
  async readiness({ monitor, request }) {
    const readiness = await monitor.readiness();
    return jsonReply(request, readiness, readiness.ready ? 200 : 503);
  },

  async metrics({ monitor, request }) {
    return reply(request, Buffer.from(await monitor.metrics()), { "Content-Type": METRICS_TYPE });
  },
} satisfies Partial<Handlers>;
