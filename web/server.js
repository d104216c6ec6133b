// Asks ComfyUI's server, and turns what can go wrong into sentences.
import { api } from "../../scripts/api.js";

// A browser reports a request that got no answer as a TypeError, in words of its own.
export function explainLoss(error) {
  const text = "ComfyUI's server does not answer. Start it, or check the connection, and try again.";
  throw error instanceof TypeError ? new Error(text) : error;
}

export const request = (route, options = { cache: "no-store" }) => api.fetchApi(route, options).catch(explainLoss);
export const get = async (route) => (await request(route)).json();

export function post(route, data) {
  const headers = { "Content-Type": "application/json" };
  return request(route, { method: "POST", headers, body: JSON.stringify(data) });
}

// Throws the server's own words if it refuses the prompt.
export async function ask(route, prompt) {
  const response = await post(route, { prompt });
  if (response.ok) return response.json();
  if (response.status === 400) throw new Error((await response.json()).error);
  throw new Error(`The server answered ${response.status} ${response.statusText}. Its console may say why.`);
}

export async function queuedIds() {
  const items = Object.values(await get("/queue")).flat();
  return new Set(items.map((item) => item[1]));
}
