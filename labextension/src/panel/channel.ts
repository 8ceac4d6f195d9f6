/** Asking a kernel over its control channel, which answers while a cell is running. */

import { type Kernel, KernelMessage } from '@jupyterlab/services';

import type { Requests } from '../protocol';

/** The kernel turned the request down. The message is for the user. */
export class Refusal extends Error {}

/** The kernel has not loaded the magics. */
export class NotServed extends Error {}

/** The answer was lost: the kernel restarted, or the connection broke. */
export class NoAnswer extends Error {}

export function ask<Action extends keyof Requests>(
  kernel: Kernel.IKernelConnection,
  action: Action,
  parameters: Requests[Action][0],
): Promise<Requests[Action][1]> {
  return new Promise((resolve, reject) => {
    if (kernel.isDisposed || kernel.connectionStatus !== 'connected' || /restarting|dead/.test(kernel.status)) {
      throw new NoAnswer('The kernel is not connected.');
    }
    // JupyterLab's types know only the standard messages.
    const message = KernelMessage.createMessage<KernelMessage.IDebugRequestMsg>({
      channel: 'control',
      msgType: 'monarch_request',
      session: kernel.clientId,
      username: kernel.username,
      content: { action, parameters },
    } as never);
    const future = kernel.sendControlMessage(message, true, false);
    const giveUp = () => future.dispose();
    kernel.connectionStatusChanged.connect(giveUp);
    future.done.catch(() => {
      kernel.connectionStatusChanged.disconnect(giveUp);
      reject(new NoAnswer('The kernel did not answer.'));
    });
    future.onReply = reply => {
      const content = reply.content as unknown as { status: string; answer: never; evalue: string };
      if (content.status === 'ok') {
        resolve(content.answer);
      } else {
        reject(new Refusal(content.evalue));
      }
      future.dispose();
    };
    // A kernel reports its status around each request, but for those that the magics take.
    future.onIOPub = () => {
      reject(new NotServed());
      future.dispose();
    };
  });
}

export function sleep(milliseconds: number): Promise<void> {
  return new Promise(resolve => setTimeout(resolve, milliseconds));
}
