<?xml version="1.0"?>
<!DOCTYPE module PUBLIC "-//Checkstyle//DTD Checkstyle Configuration 1.3//EN"
  "https://checkstyle.org/dtds/configuration_1_3.dtd">
<module name="Checker">
  <module name="FileLength"><property name="max" value="600"/></module>
  <module name="FileTabCharacter"/>
  <module name="LineLength"><property name="max" value="100"/></module>
  <module name="NewlineAtEndOfFile"/>
  <module name="TreeWalker">
    <module name="AvoidStarImport"/>
    <module name="ConstantName"/>
    <module name="EmptyCatchBlock"/>
    <module name="EqualsHashCode"/>
    <module name="LocalVariableName"/>
    <module name="MemberName"/>
    <module name="MethodLength"><property name="max" value="70"/></module>
    <module name="MethodName"/>
    <module name="ModifierOrder"/>
    <module name="OneStatementPerLine"/>
    <module name="RedundantImport"/>
    <module name="StringLiteralEquality"/>
    <module name="UnusedImports"/>
    <module name="WhitespaceAfter"/>
  </module>
</module>
