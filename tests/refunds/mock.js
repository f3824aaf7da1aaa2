// stripe-stateful-mock on loopback (its own launcher binds every interface), with faults that a test can script.
const http = require("node:http");
const { json } = require("node:stream/consumers");
const { createExpressApp } = require("stripe-stateful-mock");
const { charges } = require("stripe-stateful-mock/dist/api/charges");
const { refunds } = require("stripe-stateful-mock/dist/api/refunds");

const app = createExpressApp();
// Each step of `script` meets one POST of a refund. `seen` has the requests of Stripe's client.
// Each step of `readScript` answers one GET. `overrides` replaces fields of charges and refunds, by id.
const control = { script: [], readScript: [], listLags: false, seen: [], overrides: {}, lastCreateParams: null };
let step = {};

const create = refunds.create;
refunds.create = (...parameters) => {
  control.lastCreateParams = parameters[1];
  const refund = create(...parameters);
  const { made, later } = step;
  setImmediate(() => Object.assign(refund, later));
  return Object.assign(refund, made);
};

const applyOverrides = (object) => Object.assign(object, control.overrides[object.id]);
const retrieveCharge = charges.retrieve;
charges.retrieve = (...parameters) => applyOverrides(retrieveCharge(...parameters));
const listRefunds = refunds.list;
refunds.list = (...parameters) => {
  const page = listRefunds(...parameters);
  page.data.forEach(applyOverrides);
  return page;
};

function answer(response, status, body, headers) {
  response.writeHead(status, { "Content-Type": "application/json", ...headers }).end(JSON.stringify(body));
}

async function serve(request, response) {
  const { method, headers } = request;
  const path = request.url.split("?")[0];
  if (path === "/control") return answer(response, 200, Object.assign(control, await json(request)));
  if (!headers["x-stripe-client-user-agent"]) return app(request, response);

  control.seen.push({ method, path, headers });
  const readStep = method === "GET" && control.readScript.shift();
  if (readStep?.hangs) return;
  if (readStep?.status) return answer(response, readStep.status, { error: readStep.error });
  if (path !== "/v1/refunds") return app(request, response);
  if (method === "GET" && control.listLags) return answer(response, 200, { object: "list", data: [], has_more: false });
  if (method === "GET") return app(request, response);
  step = control.script.shift() ?? {};
  if (step.status) return answer(response, step.status, { error: step.error }, step.headers);
  if (step.loseAnswer) response.end = () => request.socket.destroy();
  app(request, response);
}

const server = http.createServer(serve);
server.keepAliveTimeout = 0;
server.listen(Number(process.argv[2]), "127.0.0.1", () => console.log("listening"));
