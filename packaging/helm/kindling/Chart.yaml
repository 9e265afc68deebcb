apiVersion: v2
name: kindling
description: A fleet of microVM hosts for AI-agent tasks, behind one API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
