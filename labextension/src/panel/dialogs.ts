/** What the panel's buttons ask, and show. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';

import type { Requests } from '../protocol';
import { element } from '../view/dom';
import { nameRanks } from '../view/selector';

export async function askHowToStart(needsName: boolean): Promise<Requests['start'][0] | null> {
  const size = element('input', '', { type: 'number', min: '1', placeholder: 'One for each GPU, or 2' });
  const placeholder = needsName ? 'To tell it from the other meshes' : "The notebook's";
  const name = element('input', '', { type: 'text', placeholder, required: needsName });
  const fields = [element('label', '', {}, 'Ranks', size), element('label', '', {}, 'Name', name)];
  const { button } = await showDialog({
    title: 'Start a mesh',
    body: new Widget({ node: element('div', 'monarch-form', {}, ...fields) }),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: 'Start' })],
    focusNodeSelector: 'input',
  });
  return button.accept ? { size: size.value ? size.valueAsNumber : null, name: name.value.trim() || null } : null;
}

/** Where only some ranks are beyond use, replacing just those is the default. */
export async function askWhatToRestart(
  mesh: string,
  broken: number[],
  size: number,
): Promise<{ ranks: number[] | null } | null> {
  const isPartial = broken.length > 0 && broken.length < size;
  const all = Dialog.warnButton({ label: isPartial ? 'Restart all' : 'Restart' });
  const some = Dialog.okButton({ label: `Restart ${nameRanks(broken)}` });
  const { button } = await showDialog({
    title: `Restart ${mesh}?`,
    body: 'A rank that is restarted loses its variables.',
    buttons: [Dialog.cancelButton(), all, ...(isPartial ? [some] : [])],
  });
  return button.accept ? { ranks: button.label === some.label ? broken : null } : null;
}

export async function confirmStop(mesh: string): Promise<boolean> {
  const { button } = await showDialog({
    title: `Stop ${mesh}?`,
    body: 'Its ranks end, and their variables are lost. Its log is kept.',
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Stop' })],
  });
  return button.accept;
}

export async function showReport(title: string, text: string): Promise<void> {
  await showDialog({
    title,
    body: new Widget({ node: element('div', '', {}, element('pre', 'monarch-report', {}, text)) }),
    buttons: [Dialog.okButton({ label: 'Close' })],
  });
}
